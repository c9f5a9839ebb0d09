"""Imported first by a script, so that Ctrl-C during its slow imports gives no traceback.

Until `jaxnets.cli.command` takes the signal over, the system simply ends the process.
"""

import signal

if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
