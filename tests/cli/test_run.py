"""`dsenv run`."""

import subprocess

from tests.support.commands import DSENV, cli


class TestRun:
    def test_the_exit_status_and_arguments_are_passed_on(self, create):
        create()
        assert (
            cli("run", "--", "sh", "-c", 'echo "$1"; exit 42', "-", "--json $HOME", status=42).stdout
            == "--json $HOME\n"
        )
        cli("run", "no-such-command", status=127)

    def test_signals_reach_the_command(self, create):
        create()
        script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
        with subprocess.Popen([*DSENV, "run", "sh", "-c", script], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            child.terminate()
            assert child.wait(30) == 7

    def test_there_must_be_an_environment(self):
        assert "error[no-environment]" in cli("run", "true", status=2).stderr
