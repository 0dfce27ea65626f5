# Sourced by ./dev: runs tests in gVisor's sandbox. Debian's build of it has no pidfds. It needs root.

need_system_packages runsc
bundle=$(mktemp -d)
trap 'rm -rf "$bundle"' EXIT

# Runs a command over a read-only view of this machine's files, with no network.
in_sandbox() {
  python - "$@" >"$bundle/config.json" <<'PYTHON'
import json, os, sys
environment = [f"{name}={os.environ[name]}" for name in ("PATH", "PYTHONPATH")]
# LLVM's OpenMP aborts on gVisor's description of the processors.
environment += ["KMP_TOPOLOGY_METHOD=flat", "TMPDIR=/var/tmp"]
mounts = [("/proc", "proc"), ("/dev", "tmpfs"), ("/dev/shm", "tmpfs"), ("/var/tmp", "tmpfs")]
json.dump({
    "ociVersion": "1.0.0",
    "root": {"path": "/", "readonly": True},
    "process": {"args": sys.argv[1:], "cwd": os.getcwd(), "env": environment},
    "mounts": [{"destination": path, "type": kind, "source": kind} for path, kind in mounts],
}, sys.stdout)
PYTHON
  runsc --root="$bundle/state" --network=none --ignore-cgroups run --bundle "$bundle" "ringloader-$$" \
    </dev/null 2>&1 | cat
}

build_module
if (($# == 0)); then
  set -- tests/python/parity/test_drop_in.py tests/python/workers/test_faults.py \
    -k '(shuffled_random or a_death_names or parent_is_killed or exit_is_silent) and not server'
fi
in_sandbox "$(command -v python)" -m pytest -p no:cacheprovider "$@"
