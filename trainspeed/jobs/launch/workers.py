"""Start workers, talk to them, and make sure that they end."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, cast

from trainspeed import paths
from trainspeed.errors import InputError, TrainspeedError
from trainspeed.protocol import Answer, Counts, Exited, Fault, Inspect, Progress, Reply, Request, Started
from trainspeed.spec.frameworks import FRAMEWORKS
from trainspeed.worker.faults import without_colours
from trainspeed.worker.main import read_messages, write_message

BOOT = str(paths.PACKAGE / "worker" / "boot.py")
ON_LOOPBACK = (sys.executable, "-I", "-S", str(paths.PACKAGE / "worker" / "oneflow" / "loopback.py"))
# macOS has fork, but its GPU and system frameworks do not survive one.
CAN_FORK = sys.platform == "linux"
DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
TICK_S = 0.25
EXIT_WAIT_S = 30
INSTALL_HINTS = {module: framework.install for framework in FRAMEWORKS.values() for module in framework.modules}

# Called now and then while the parent waits.
Tick = Callable[[], None] | None


class WorkerFault(TrainspeedError):
    """A request that ended without a result. `status` is the run's: oom, failed or invalid."""

    def __init__(self, status: str, message: str, part: str | None = None) -> None:
        super().__init__(message)
        self.status, self.part = status, part


def as_error(fault: Fault) -> TrainspeedError:
    if fault.kind == "missing":
        hint = INSTALL_HINTS.get(fault.message, "install it there")
        return InputError(f"The worker's Python has no module {fault.message!r}: {hint}")
    return InputError(fault.message) if fault.kind == "input" else WorkerFault(fault.kind, fault.message, fault.part)


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0


class Worker:
    """The parent's end of one worker process."""

    def __init__(
        self,
        requests: int,
        replies: int,
        log: IO[bytes] | None,
        timeout: float,
        process: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self.timeout = timeout
        self.pid = process.pid if process else None
        self._requests: int | None = requests
        self._log, self._process = log, process
        self._inbox: queue.SimpleQueue[Answer | Fault | Exited] = queue.SimpleQueue()
        self._progress: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._oom_kills = _oom_kills()
        self._has_started, self._asked_at = False, time.monotonic()
        threading.Thread(target=self._listen, args=(replies,), daemon=True).start()

    def _listen(self, replies: int) -> None:
        status = None
        for message in read_messages(replies):
            if isinstance(message, Exited):
                status = message.status
                break
            if isinstance(message, Started):
                self.pid, self._has_started, self._asked_at = self.pid or message.pid, True, time.monotonic()
            elif isinstance(message, Progress):
                self._progress.put(message.reached)
            elif isinstance(message, Answer | Fault):
                self._inbox.put(message)
        os.close(replies)
        status = self._process.wait() if self._process else status
        self._ended.set()
        self._inbox.put(Exited(status))

    def send(self, request: Request[Any]) -> None:
        assert self._requests is not None
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError):  # A dead worker is reported by `receive`.
            write_message(self._requests, request)

    def is_overdue(self, timeout: float) -> bool:
        # Until it has started, a worker is waiting for the framework's import, which may be slow.
        return time.monotonic() - self._asked_at > (timeout if self._has_started else max(timeout, 300))

    def progress(self) -> int:
        """How far a busy worker has got, from its listening thread. -1 if not even that answers."""
        assert self._requests is not None
        with contextlib.suppress(OSError, queue.Empty):
            write_message(self._requests, Progress())
            return self._progress.get(timeout=1)
        return -1

    def poll(self, seconds: float) -> Answer | Fault | None:
        """The reply, if it comes within so many seconds."""
        try:
            message = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(message, Fault) and self._log is None:
            print(message.traceback, file=sys.stderr)
        return self._death(message.status) if isinstance(message, Exited) else message

    def receive(self, request: Request[Reply], tick: Tick = None) -> Reply:
        """The answer to the request that was sent last."""
        while (reply := self.poll(TICK_S)) is None:
            if self.is_overdue(self.timeout):
                silence = f"no answer for {self.timeout:g} s"
                raise WorkerFault("failed", f"The worker hung: {silence}. If it is only slow, raise --timeout")
            if tick:
                tick()
        if isinstance(reply, Fault):
            raise as_error(reply)
        return cast(Reply, reply.value)

    def call(self, request: Request[Reply], tick: Tick = None) -> Reply:
        self.send(request)
        return self.receive(request, tick)

    def _death(self, status: int | None) -> Fault:
        said = self._last_words()
        if (status == -9 and _oom_kills() > self._oom_kills) or re.search("bad_alloc|allocate failed", said):
            return Fault("oom", "Out of memory on the host")
        how = "crashed" if status is None else f"exited with status {status}"
        if status is not None and status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status is not None and status >= 0xC0000000:  # Windows' codes for a crash
            how = f"crashed with code 0x{status:X}"
        said = f", after printing {said!r}" if said else ""
        return Fault("failed", f"The worker {how}{said}. --debug shows its output")

    def _last_words(self) -> str:
        if self._log is None:
            return ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 20_000))
        # faulthandler's dump of the stack is for --debug.
        output = self._log.read().decode(errors="replace")
        output = re.split("Fatal Python error|Windows fatal exception", output)[0]
        output = without_colours(output)
        # C++ code gives its cause, in an exception or a fatal log line, and then prints more.
        causes = re.findall(r"(?m)^(?:  what\(\):|F\d{4,8} [^\]]*\])(.+)", output)
        return (causes[-1] if causes else output.strip().rpartition("\n")[2]).strip()[:200]

    def close(self) -> None:
        """Ends the worker and its children, and waits until its memory is free for the next one."""
        if self._requests is None:
            return
        os.close(self._requests)
        self._requests = None
        if self.pid is not None and not self._ended.is_set():
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    subprocess.run(["taskkill", "/F", "/T", "/PID", str(self.pid)], capture_output=True)
                else:
                    os.killpg(self.pid, signal.SIGKILL)
            self._ended.wait(EXIT_WAIT_S)
        if self._log:
            self._log.close()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Launcher:
    """Starts fresh workers of one interpreter and environment.

    With `debug`, what workers print goes to standard error; otherwise only a crash's last line is shown.
    They start in `folder`, or else in the current one.
    """

    def __init__(
        self,
        python: str | None = None,
        framework: str = "torch",
        environment: Mapping[str, str] | None = None,
        *,
        debug: bool = False,
        fork: bool = CAN_FORK,
        folder: Path | None = None,
    ) -> None:
        self.python, self.framework, self.debug, self.fork = python or sys.executable, framework, debug, fork
        self.folder = folder
        # PyTorch's own cache is in the temporary folder, which a reboot empties. JAX has none unless it is told.
        cache = {
            "TORCHINDUCTOR_CACHE_DIR": str(paths.cache_folder() / "compiled"),
            "JAX_COMPILATION_CACHE_DIR": str(paths.cache_folder() / "compiled-xla"),
        }
        self._environment = {**cache, **os.environ, **(environment or {})}
        self._server: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        # What has already been counted through this launcher.
        self.inspected: dict[Inspect, Counts] = {}
        # Under torchrun, the `ranks.Relay` to the other ranks.
        self.relay: Any = None
        self._siblings: dict[str, Launcher] = {}
        self._for_ranks: Launcher | None = None
        # The command that the interpreter runs under, if any.
        self._wrapper: tuple[str, ...] = ()

    def for_framework(self, framework: str) -> Launcher:
        """The same interpreter and environment, with workers of that framework. It is closed with this one."""
        if framework == self.framework:
            return self
        if framework not in self._siblings:
            options: dict[str, Any] = {"debug": self.debug, "fork": self.fork, "folder": self.folder}
            self._siblings[framework] = type(self)(self.python, framework, self._environment, **options)
        return self._siblings[framework]

    def for_ranks(self) -> Launcher:
        """Ranks that would listen on every interface are forks of a server that has only loopback."""
        if not (FRAMEWORKS[self.framework].ranks_listen_everywhere and CAN_FORK):
            return self
        if self._for_ranks is None:
            options: dict[str, Any] = {"debug": self.debug, "folder": self.folder}
            self._for_ranks = type(self)(self.python, self.framework, self._environment, **options)
            self._for_ranks._wrapper = ON_LOOPBACK
        return self._for_ranks

    def _popen(self, *arguments: str, **streams: Any) -> subprocess.Popen[bytes]:
        if os.path.isdir(self.python):
            raise InputError(f"{self.python} is a folder; name its interpreter, such as {self.python}/bin/python.")
        try:
            # In a session of its own, so that Ctrl-C reaches only the parent, which then cleans up.
            python = os.path.abspath(self.python) if os.path.dirname(self.python) else self.python
            command = [*self._wrapper, python, BOOT, *arguments]
            return subprocess.Popen(command, env=self._environment, cwd=self.folder, **DETACHED, **streams)
        except OSError as error:
            raise InputError(f"Cannot start {self.python}: {error.strerror}. Check the path.") from error
        except ValueError as error:
            raise InputError(f"Cannot start {self.python!r} with these variables: {error}.") from error

    def _running_server(self, output: int) -> socket.socket:
        if self._control is None or self._server is None or self._server.poll() is not None:
            self._stop_server()
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self._server = self._popen(
                    *("fork_server", self.framework, str(theirs.fileno())),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
        return self._control

    def start(self, timeout: float) -> Worker:
        log = None if self.debug else tempfile.TemporaryFile()  # noqa: SIM115 (the worker closes it)
        output = log.fileno() if log else 2
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        process = None
        try:
            if self.fork:
                control = self._running_server(output)
                with contextlib.suppress(OSError):  # A dead server shows as a crashed worker.
                    socket.send_fds(control, [b"fork"], [their_requests, their_replies, output])
            else:
                process = self._popen("main", self.framework, stdin=their_requests, stdout=their_replies, stderr=output)
        finally:
            os.close(their_requests)
            os.close(their_replies)
        return Worker(requests, replies, log, timeout, process)

    def renew(self) -> None:
        """Makes the next workers independent of the earlier ones, which must have ended.

        Forks of one server share its heap's layout. That is a matter of chance, and can double a small CPU step.
        """
        if self._for_ranks:
            self._for_ranks.renew()
        if self.relay:  # Its worker would end with the server.
            self.fork = False
        elif self._server:
            self._stop_server()
            self._running_server(2 if self.debug else subprocess.DEVNULL)  # now, so that two sides import at once

    def close(self) -> None:
        self._stop_server()
        for launcher in filter(None, (self._for_ranks, *self._siblings.values())):
            launcher.close()

    def _stop_server(self) -> None:
        if self._control:
            self._control.close()
        if self._server:
            self._server.terminate()
            self._server.wait()
        self._control = self._server = None

    def __enter__(self) -> Launcher:
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if self.relay:
            if not isinstance(error, KeyboardInterrupt):
                self.relay.leave()
            self.relay.worker.close()
        self.close()
