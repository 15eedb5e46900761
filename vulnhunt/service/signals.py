"""The signals that ask a process to stop."""

import signal


def stop_signals() -> list[signal.Signals]:
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    return [signal.SIGINT, signal.SIGTERM, *hang_up]
