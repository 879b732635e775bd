from dsenv.util import process


def test_a_child_is_not_told_of_a_jobserver_that_it_cannot_reach(monkeypatch):
    monkeypatch.setenv("MAKEFLAGS", "s -j2 --jobserver-auth=3,4 -- A=b")
    assert process.run(["printenv", "MAKEFLAGS"]).stdout == "s -j2 -- A=b\n"
