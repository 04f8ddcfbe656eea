"""The tasks of the stored fixture. They must never change: its runs are replayed against them."""

import time

import shepherd as sp


@sp.effect
def ticket(title: str) -> int:
    return len(title)


@sp.task
def fix(repo: sp.GitRepo, issue: str) -> str:
    """Fix `issue`."""


@sp.task
def release(repo: sp.GitRepo) -> str:
    version = repo.sh("cat VERSION").stdout.strip()
    (repo.path / "NOTES").write_text(f"ticket {ticket('release')}\n")
    return f"{version}: {fix(repo, 'x must be 2')}"


@sp.effect
def scale(began: float) -> float:
    return float("inf")


@sp.task
def measure(repo: sp.GitRepo) -> float:
    size = scale(time.time())
    (repo.path / "SIZE").write_text(f"{size}\n")
    return size


# Since format 2


@sp.task
def look(repo: sp.GitRepo, shot: sp.Image) -> str:
    """Say what `shot` shows."""


def withdraw(number: int, title: str) -> None:
    pass


@sp.effect(undo=withdraw)
def announce(title: str) -> int:
    return len(title)


@sp.task
def publish(repo: sp.GitRepo, shot: sp.Image) -> sp.Image:
    announce("news")
    return shot
