"""What is done for hosts that are not this one, as far as it can be tried here."""

import os
import platform
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import need

import shepherd as sp
from shepherd.admin import criu_package, remedies
from shepherd.sandbox import confine, shell
from shepherd.sandbox.kernel import darwin, landlock, seatbelt
from shepherd.trace.grants import Policy


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_landlock_closes_files_and_its_gaps_are_named(tmp_path, monkeypatch, version):
    need(landlock.abi() >= version, "Landlock")
    monkeypatch.setattr(landlock, "abi", lambda: version)  # A kernel holds an older ruleset to its older meaning.
    (tmp_path / "open").mkdir()
    (file := tmp_path / "file").write_text("x")
    with ThreadPoolExecutor(1) as jail:
        jail.submit(landlock.restrict, [str(tmp_path)], [str(tmp_path / "open")], ports=[]).result()
        assert jail.submit((tmp_path / "open/new").write_text, "x").result() == 1
        assert isinstance(jail.submit(file.unlink).exception(), PermissionError)
        assert jail.submit(os.truncate, file, 0).exception() is None
    with pytest.raises(sp.ShepherdError, match=r"network.*6\.7.*truncate.*6\.2"):
        confine.require(Policy.of({".": True}))
    assert confine.mechanism() == "landlock"


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's")
@pytest.mark.parametrize(
    ("file", "text", "wanted"),
    [
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n", f'"{os.path.realpath(sys.executable)}" flags'),
        ("proc/sys/kernel/unprivileged_userns_clone", "0\n", "sudo sysctl kernel.unprivileged_userns_clone=1"),
        (".dockerenv", "", "no --privileged"),
    ],
)
def test_the_remedy_fits_the_host(tmp_path, file, text, wanted):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    assert wanted in remedies.for_overlay("This host refuses a user namespace.", tmp_path)


def test_another_distribution_is_told_its_package(monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "rocky", "ID_LIKE": "rhel fedora"})
    with pytest.raises(sp.ShepherdError, match="sudo dnf install criu"):
        criu_package.sources()


def test_macos_gives_arguments_and_environment():
    data = struct.pack("i", 3) + b"/bin/sh\0\0\0sh\0a b\0\0A=1=2\0B=\0\0\0ptr_munge=\0"
    assert darwin.parse(data) == (["sh", "a b", ""], {"A": "1=2", "B": ""})
    assert darwin.parse(b"") == ([], {})


def test_certificates_are_checked_only_with_a_network_grant():
    assert ["trustd" in seatbelt.profile([], [], online=online) for online in (False, True)] == [False, True]


def test_variables_are_saved_by_name_for_an_old_bash(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    argv, state = shell.argv("/bin/bash", str(tmp_path), str(tmp_path), None), b""
    assert "declare -p;" not in argv[4]
    for command in ("export A='x y'; _b=(1 2); IFS=:", 'printenv A; echo "${_b[*]}"'):
        (tmp_path / shell.COMMAND).write_text(command)
        (tmp_path / shell.STATE).write_bytes(shell.script(state))
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True)
        state = shell.next_state((tmp_path / shell.DUMP).read_bytes(), state, str(tmp_path), str(tmp_path), moved=True)
    assert (done.stdout, done.stderr) == (b"x y\n1:2\n", b"")
