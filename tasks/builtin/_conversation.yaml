# This asks a user's file of conversations. `questions/conversations.py` writes their prompts.
include: _written.yaml
doc_to_text: ""
generation_kwargs: {until: ["\nUser:"], max_gen_toks: 256}
metadata: {version: 1, questions: true, conversations: true, prefers_chat: true}
