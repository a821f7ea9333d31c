#!/bin/sh
# corepair's libvirt hook, written by `corepair-agent install`.
#
# libvirt kills a VM whose hook fails, even a running one when libvirtd restarts. So this acts only
# on a VM that is starting or migrating in, and fails only on corepair's explicit refusal.
python=@PYTHON@
library=@LIBRARY@
root=@ROOT@
state=@STATE@
timeout_s=5

case "${2-} ${3-}" in
"prepare begin" | "started begin") ;;
*) exit 0 ;;
esac

# A VM waits for this, so the interpreter skips garbage collection and finalization.
program='import gc, os, sys; gc.disable()
from corepair.agents.node.hook import main
os._exit(main(sys.argv[1:]))'

# Standard output is dropped, as libvirt may take it for a changed domain.
PYTHONPATH=$library timeout -s KILL "$timeout_s" \
	"$python" -S -P -c "$program" "$root" "$state" "$1" "$2" >/dev/null
status=$?
case $status in
0) rm -f "$state/hook-$2.failed" ;;
77) exit 1 ;;
*)
	# libvirt shows nothing of a hook that succeeds, so the agent reports this file.
	echo "$status" >"$state/hook-$2.failed"
	echo "corepair: the hook failed with status $status; $1 is let through" >&2
	;;
esac
exit 0
