"""What the user has said of the results outlives the database."""

from support.user import scripted


def test_rebuild_keeps_tags_suites_and_new_names(user, model):
    for limit, tag in ((10, "first"), (20, "second"), (10, "later")):
        user.run("-c", model, "-t", "choose", "--limit", limit, "--tag", tag, *scripted())
        with (user.store / "tags.jsonl").open("a") as file:
            file.write('\n[["results/cut short by a cra')
    user.call("suite", "mine", "-t", "choose")
    user.call("rename", "tiny", "small")

    def state():
        rows = user.query("scores", "--metric", "acc") + user.query("scores", "-t", "mine")
        return sorted((row["model"], row["task"], row["n"], sorted(row["tags"])) for row in rows)

    before = state()
    assert ("small", "choose", 10, ["first", "later"]) in before and "mine" in {row[1] for row in before}
    for file in user.store.glob("results.db*"):
        file.unlink()
    user.call("doctor", "--rebuild")
    assert state() == before
