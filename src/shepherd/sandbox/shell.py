"""A shell's state as data. Each command gets a new bash, which loads the state and leaves the next.

The state is a bash script. It holds only what differs from a fresh shell, so the environment that
the driver passes in stays out of the store.
"""

import os
import re
import shlex
import string
import sys
from functools import lru_cache

COMMAND, STATE, DUMP = "command", "state", "dump"

# With its directory gone, a shell runs only a command that begins by going elsewhere. Even that one starts in a
# deleted directory, so that if its `cd` fails, the rest of it finds no files.
_IF_LOST = (
    """if [[ -n ${__sp_lost-} && -z $__sp_cwd ]]; then __sp_pattern='^[[:space:]]*cd +(-- +)?["'"'"']?[/~$]'; """
    '[[ $__sp_command =~ $__sp_pattern ]] && command -p mkdir -p "$__sp_x/gone" && builtin cd "$__sp_x/gone" '
    '&& command -p rmdir "$__sp_x/gone" || { __sp_saved=1; builtin printf '
    r"""'The working directory %s no longer exists, so nothing was run.\nBegin the next command with: cd %q\n' """
    '"$__sp_lost" "$__sp_root" >&2; builtin exit 1; }; fi; '
)
# Before bash 4, as on macOS, `declare -p` gives declarations only of the variables that it is given by name.
_BY_NAME = "builtin declare -p " + " ".join(f'"${{!{letter}@}}"' for letter in string.ascii_letters + "_")
# A shell that is started ahead of its command has a pipe as its input, and waits there.
_IF_EARLY = "if [[ -p /dev/stdin ]]; then read -r __sp_go || { __sp_saved=1; exit 1; }; exec </dev/null; SECONDS=0; fi; "
# $1 is the exchange directory and $2 the root. It is all one line, so errors count from line 1.
_SCRIPT = (
    '__sp_x=$1 __sp_root=$2 __sp_cwd=$3; set --; declare -p >"$__sp_x/dump"; '
    "__sp_save() { { __sp_code=$?; [[ $BASH_SUBSHELL = 0 && -z ${__sp_saved-} ]] || return 0; __sp_saved=1; "
    "[[ . -ef ${PWD-} ]] || builtin cd -P . || :; "  # It was renamed, or removed.
    r"""builtin printf '\0%s\0%s\0' "$SHELLOPTS" "$PWD"; builtin set +euxv; builtin unset __sp_command; """
    r"""builtin declare -p; builtin printf '\0%s\0' "${BASHOPTS-}"; builtin declare -f; """
    r"""builtin alias -p; builtin umask -p; builtin printf '\0'; } >>"$__sp_x/dump" 2>/dev/null; }; """
    f"{_IF_EARLY}"
    "__sp_command=$(<\"$__sp_x/command\"); trap '{ __sp_save; } 2>/dev/null' EXIT; "
    '. "$__sp_x/state" 2>/dev/null; [[ -z $__sp_cwd ]] || builtin cd -- "$__sp_root/$__sp_cwd" || exit; '
    f"{_IF_LOST}"
    'eval "${__sp_options-}$__sp_command"; { __sp_save; builtin exit "$__sp_code"; } 2>/dev/null'
)

_DECLARATION = re.compile(
    rb"""declare -\S+ (\w+)(?:=(?:"(?:[^"\\]|\\.)*+"|\$'(?:[^'\\]|\\.)*+'|'[^']*+'|\\.|[^"'\n\\])*+)?\n""", re.DOTALL
)
_BASH_OWN = re.compile(
    rb"__sp_\w+|BASH(?:_(?!ENV$)\w+|OPTS|PID)?|_|S?RANDOM|SECONDS|EPOCH\w+|LINENO|FUNCNAME|PIPESTATUS|SHELLOPTS"
    rb"|SHLVL|E?UID|PPID|PWD|GROUPS|DIRSTACK|HISTCMD|COMP_WORDBREAKS"
)
_SHELL_OPTIONS = re.compile(rb'^declare -\w+ BASHOPTS="([\w:]*)"$', re.MULTILINE)
_OUR_FUNCTION = re.compile(rb"^__sp_save \(\) \n.*?^}\n", re.DOTALL | re.MULTILINE)
_USUAL_OPTIONS = {b"braceexpand", b"hashall", b"interactive-comments"}
# Restoring these would end the next command early, or have it print our own script.
_TRANSIENT_OPTIONS = {b"noexec", b"onecmd", b"verbose", b"privileged"}
_DIRECTORY = b"\n#cwd\n"
_AFTER_CD = b"; OLDPWD=$__sp_old\n"


def _script_by_name() -> str:
    return re.sub(r"(?:builtin )?declare -p(?=[ ;])", lambda _: f"{{ {_BY_NAME}; }} 2>/dev/null", _SCRIPT)


def argv(bash: str, exchange: str, root: str, cwd: str | None) -> list[str]:
    script = _script_by_name() if bash == "/bin/bash" and sys.platform == "darwin" else _SCRIPT
    return [bash, "--noprofile", "--norc", "-c", script, "bash", exchange, root, cwd or ""]


def script(state: bytes) -> bytes:
    """A state as bash loads it. If its directory cannot be entered, `__sp_lost` names that directory."""
    return state.removesuffix(_AFTER_CD) + b" || __sp_lost=$_" + _AFTER_CD if state.endswith(_AFTER_CD) else state


def _variables(listing: bytes) -> dict[bytes, bytes]:
    return {match[1]: match[0] for match in _DECLARATION.finditer(listing) if not _BASH_OWN.fullmatch(match[1])}


@lru_cache(maxsize=16)  # Most commands leave the shell as they found it.
def next_state(dump: bytes | None, previous: bytes, root: str, exchange: str, *, moved: bool) -> bytes:
    """The state that a command left. A shell that was killed or replaced leaves the previous one.

    Unless `moved`, the command had its own directory, and the saved one stays.
    """
    parts = (dump or b"").split(b"\0")
    if len(parts) != 7:
        return previous
    fresh, options, cwd, variables, shell_options, definitions, _ = parts
    moved = moved and not cwd.startswith(os.fsencode(f"{exchange}/gone"))
    before, after = _variables(fresh), _variables(variables)
    lines = [b"unset %s\n" % name for name in before if before[name] != after.get(name)]
    lines += [line for name, line in after.items() if before.get(name) != line]
    usual, now = set(b"".join(_SHELL_OPTIONS.findall(fresh)).split(b":")), set(shell_options.split(b":"))
    for flag, names in ((b"-s", now - usual - {b""}), (b"-u", usual - now - {b""})):
        lines += [b"shopt %s %s\n" % (flag, b" ".join(sorted(names)))] if names else []
    lines += [_OUR_FUNCTION.sub(b"", definitions)]
    chosen = set(filter(None, options.split(b":"))) - _USUAL_OPTIONS - _TRANSIENT_OPTIONS
    if chosen:
        lines += [b"__sp_options='set%s; '\n" % b"".join(b" -o " + name for name in sorted(chosen))]
    return b"".join(lines) + _DIRECTORY + (_change_directory(cwd, root) if moved else previous.rpartition(_DIRECTORY)[2])


def _change_directory(cwd: bytes, root: str) -> bytes:
    """Relative to the root, which is not at the same path on every backend. OLDPWD is kept."""
    path = cwd.decode(errors="surrogateescape").removesuffix("/.")
    if path == root:
        return b""
    target = f'"$__sp_root"{shlex.quote(path[len(root) :])}' if path.startswith(root + "/") else shlex.quote(path)
    return f"__sp_old=${{OLDPWD-}}; builtin cd -- {target}".encode(errors="surrogateescape") + _AFTER_CD
