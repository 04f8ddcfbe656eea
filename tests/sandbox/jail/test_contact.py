import shutil
import socket

import pytest
from support import need

import shepherd as sp


def test_a_fork_across_a_vetoed_command_says_what_it_reached(ws, caplog):
    def veto(effect, proceed):
        proceed(effect)
        raise sp.Denied("no")

    need(shutil.which("curl"), "curl")
    with socket.create_server(("127.0.0.1", 0)) as server:
        host = f"127.0.0.1:{server.getsockname()[1]}"
        with sp.handle(sp.Shell, veto):
            run = ws.open(ws.network(host))
        with pytest.raises(sp.Denied):
            run.sh(f"curl -sv --proxytunnel http://{host}/ 2>log & until grep -q established log; do sleep 0.01; done", 60)
    run.fork(at=0)
    assert f"reached {host}. That cannot be undone" in caplog.text
