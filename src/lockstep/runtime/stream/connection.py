"""A client's connection. It never reconnects, since its requests would be lost unnoticed."""

import zmq
from zmq.utils.monitor import recv_monitor_message

from lockstep.base.errors import LockstepError, OptionError
from lockstep.runtime.stream.endpoints import KEEPALIVE

# With reconnection off, ZeroMQ would drop the frames that came before the connection's end.
_NEVER_MILLISECONDS = 10**9
_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_DISCONNECTED
)


class StreamError(LockstepError):
    """The connection has failed, and with it every submission that was not done."""

    def __init__(self, message: str, code: str = "connection") -> None:
        super().__init__(message)
        self.code = code


class Connection:
    def __init__(self, endpoint: str, key: bytes | None, timeout: float) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._context = zmq.Context()
        try:
            self._connect(key)
        except BaseException:
            self.close()
            raise

    def send(self, data: bytes) -> None:
        self._wait(zmq.POLLOUT)
        if self._monitor.poll(0):
            raise self._lost()
        self._socket.send(data, zmq.DONTWAIT)

    def receive(self) -> bytes:
        self._wait(zmq.POLLIN)
        return self._socket.recv()

    def close(self) -> None:
        self._context.destroy(0)

    def _connect(self, key: bytes | None) -> None:
        """Tries both kinds of handshake, since the wrong kind fails without giving a reason."""
        for password in (key, b"" if key is None else None):
            match self._shake_hands(password):
                case zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    return
                case zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                    why = "needs its API key" if key is None else "has another API key"
                    raise StreamError(f"the server at {self._endpoint} {why}", "invalid_api_key")
                case zmq.EVENT_CONNECT_RETRIED:
                    raise StreamError(f"cannot connect to a server at {self._endpoint}")
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(0)
        raise StreamError(f"what listens at {self._endpoint} is not a Lockstep stream")

    def _shake_hands(self, password: bytes | None) -> int:
        socket = self._socket = self._context.socket(zmq.DEALER)
        socket.setsockopt(zmq.LINGER, 0)  # in case it is collected without being closed
        socket.setsockopt(zmq.RECONNECT_IVL, _NEVER_MILLISECONDS)
        socket.setsockopt(zmq.HANDSHAKE_IVL, 0)  # the server may still be loading its model
        socket.setsockopt(zmq.IPV6, self._endpoint.startswith("tcp://["))
        socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
        options = zmq.TCP_KEEPALIVE_IDLE, zmq.TCP_KEEPALIVE_INTVL, zmq.TCP_KEEPALIVE_CNT
        for option, value in zip(options, KEEPALIVE, strict=True):
            socket.setsockopt(option, value)
        if password is not None:
            socket.setsockopt(zmq.PLAIN_USERNAME, b"lockstep")
            socket.setsockopt(zmq.PLAIN_PASSWORD, password or b" ")  # a space is never a valid key
        name = "inproc://null" if password is None else "inproc://plain"
        self._monitor = socket.get_monitor_socket(_EVENTS, name)
        try:
            socket.connect(self._endpoint)
        except zmq.ZMQError as error:
            raise OptionError(f"cannot connect to {self._endpoint}: {error.strerror}") from None
        if not self._monitor.poll(round(self._timeout * 1000)):
            raise self._silent()
        return recv_monitor_message(self._monitor)["event"]

    def _wait(self, event: int) -> None:
        if self._context.closed:
            raise StreamError("the client is closed")
        if self._socket.poll(0, event):
            return
        poller = zmq.Poller()
        poller.register(self._socket, event)
        poller.register(self._monitor, zmq.POLLIN)
        ready = poller.poll(round(self._timeout * 1000))
        if not self._socket.poll(0, event):  # frames from before a disconnect are still read
            raise self._lost() if ready else self._silent()

    def _lost(self) -> StreamError:
        return StreamError(f"the server at {self._endpoint} has closed the connection")

    def _silent(self) -> StreamError:
        message = f"the server at {self._endpoint} has said nothing for {self._timeout:g} s"
        return StreamError(message, "timeout")
