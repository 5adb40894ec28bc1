"""Servers on loopback that stand in for those that no registry has, or that fail on demand. A token is a word."""

import json
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NOT_FOUND = 404, {"error": {"message": "no such route"}}


class Server:
    """`faults` are replies, or functions that act and return None, for the next prompts that hold `faulty`."""

    def __init__(self, **settings):
        self.asked, self.faults, self.faulty, self.delay, self.busy, self.most_busy, self.port = [], [], "", 0, 0, 0, 0
        vars(self).update(settings)
        self.start()

    def start(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", self.port), type("Handler", (_Handler,), {"served": self}))
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def handle(self, path, body, headers):
        if not path.endswith("completions"):
            return self.reply(path, body, headers)
        self.asked.append(body | {"time": time.monotonic()})
        fault = self.faults.pop(0) if self.faults and self.faulty in json.dumps(body) else None
        if found := (fault() if callable(fault) else fault):
            return found
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        try:
            time.sleep(self.delay)
            return self.reply(path, body, headers)
        finally:
            self.busy -= 1


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        status, content, *headers = self.served.handle(self.path, body, self.headers)
        is_stream = isinstance(content, list)
        text = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in content) if is_stream else None
        self.send_response(status)
        for name, value in (("content-type", "text/event-stream" if is_stream else "application/json"), *headers):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((json.dumps(content) if text is None else text).encode(errors="backslashreplace"))

    do_GET = do_POST

    def log_message(self, *_):
        pass


def words(text):
    return [zlib.crc32(word.encode()) % 1000 + 2 for word in text.split()]


def write(prompt, budget, stops):
    """An answer that shows how much of its prompt was read. Its pieces, and whether it ran out of its budget."""
    pieces = [f" {len(prompt)}", " tokens", "\u2028read", " and", " no", " more"]
    end = next((place for place, piece in enumerate(pieces) if piece.strip() in stops), len(pieces))
    return pieces[: min(end, budget)], budget <= end


class Kobold(Server):
    """As KoboldCpp 1.84.2's recorded replies show it."""

    context = shown_context = 1024
    last = 0
    adds_bos = True
    """1.104 adds none for a model whose file says so, though it still counts one."""
    is_newer = False
    """1.104 never doubles a BOS, and can count without one."""

    def count(self, text, special=True):
        ids = [1 if word == "<s>" else words(word)[0] for word in text.replace("<s>", "<s> ").split()]
        return ids if self.is_newer and (ids[:1] == [1] or not special) else [1, *ids]

    def reply(self, path, body, _):
        if path == "/v1/completions":
            return self._complete(body)
        if path == "/api/extra/tokencount":
            ids = ids if len(ids := self.count(body["prompt"], body.get("special", True))) < 50_000 else []
            return 200, {"value": len(ids), "ids": ids}
        template = "{% for m in messages %}<s>[{{ m.role }}] {{ m.content }} {% endfor %}[assistant]"
        found = {
            "/api/extra/version": {"result": "KoboldCpp", "version": "1.84.2"},
            "/api/extra/true_max_context_length": {"value": self.shown_context},
            "/api/extra/perf": {"last_process": 0.1, "last_eval": 2.0, "last_token_count": self.last},
            "/props": {"chat_template": template, "total_slots": 1, "default_generation_settings": {"n_ctx": 1024}},
            "/v1/models": {
                "object": "list",
                "data": [{"id": "koboldcpp/smol", "owned_by": "koboldcpp", "root": "koboldcpp"}],
            },
        }
        return (200, found[path]) if path in found else NOT_FOUND

    def _complete(self, body):
        if not isinstance(body["prompt"], str):
            return 200, None
        if self.busy > 1:
            return 503, {"detail": {"msg": "Server is busy; please try again later.", "type": "service_unavailable"}}
        prompt = self.count(body["prompt"], self.adds_bos)[not (self.adds_bos or self.is_newer) :]
        prompt = prompt[body["max_tokens"] - self.context :]
        pieces, _ = write(prompt, body["max_tokens"], body.get("stop", ()))
        self.last = len(pieces)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(pieces)}
        return 200, {
            "usage": usage,
            "choices": [{"text": "".join(pieces), "finish_reason": "length", "logprobs": None}],
        }


class Api(Server):
    """With `chat_only`, like a hosted service. Otherwise like vLLM, whose numbers `precision` shifts."""

    chat_only, key, precision, context, models, thinks = False, None, 0, 10**6, ("served",), False
    tokenizes, cap, cached, only_samples = True, 10**6, 0, False

    def reply(self, path, body, headers):
        if self.key and headers.get("authorization") != f"Bearer {self.key}":
            return 401, {"error": {"message": f"Incorrect key: {headers.get('authorization')}"}}
        if path == "/v1/models":
            return 200, {"data": [{"id": name} for name in self.models]}
        if path == "/tokenize" and self.tokenizes and not self.chat_only:
            return 200, {"tokens": words(body["prompt"])}
        if path != ("/v1/chat/completions" if self.chat_only else "/v1/completions"):
            return NOT_FOUND
        if self.chat_only and (unknown := body.keys() & {"top_k", "max_tokens"}):
            return 400, {"error": {"message": f"Unknown parameter: {min(unknown)}"}}
        if self.only_samples and (body["temperature"] != 1 or body.keys() & {"top_p", "presence_penalty", "stop"}):
            return 400, {"error": {"message": "Unsupported value: only the defaults are supported with this model."}}
        prompt = " ".join(message["content"] for message in body["messages"]) if self.chat_only else body["prompt"]
        prompt = (words(prompt) if isinstance(prompt, str) else prompt)[-self.context :]
        if body.get("echo"):
            found = [None, *(-(token % 17) / 4 - 0.5 - self.precision for token in prompt[1:]), -1]
            logprobs = {
                "token_logprobs": found,
                "top_logprobs": [logprob and {"a": logprob, "b": -1} for logprob in found],
            }
            return 200, {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": len(prompt)}}
        pieces, capped = write(
            prompt, min(self.cap, body.get("max_tokens") or body["max_completion_tokens"]), body.get("stop", ())
        )
        choices = [{"delta": {"reasoning_content": "this and that"}}] * self.thinks
        choices += [{"delta": {"content": piece}} if self.chat_only else {"text": piece} for piece in pieces]
        events = [{"choices": [choice]} for choice in (*choices, {"finish_reason": "length" if capped else "stop"})]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(pieces)}
        return 200, [
            *events,
            {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": self.cached}}},
        ]
