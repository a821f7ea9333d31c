"""Carries TCP connections over one byte stream, as the guest has a serial port and no network."""

import contextlib
import itertools
import socket
import struct
import threading

_HEADER = struct.Struct("!II")
"""The connection's number, and the length of what follows. Nothing follows when it closes."""


def _run_in_background(work, *arguments):
    def run_ignoring_disconnects():
        with contextlib.suppress(OSError, ValueError):
            work(*arguments)

    threading.Thread(target=run_ignoring_disconnects, daemon=True).start()


class Tunnel:
    """One end connects to the loopback `port`, and the other calls `start_listener`."""

    def __init__(self, reader, writer, port=None):
        self._writer, self._writing, self._connections = writer, threading.Lock(), {}
        _run_in_background(self._deliver_frames, reader, port)

    def start_listener(self):
        listener = socket.create_server(("127.0.0.1", 0))

        def accept_connections():
            for number in itertools.count():
                self._add_connection(number, listener.accept()[0])

        _run_in_background(accept_connections)
        return listener.getsockname()[1]

    def _add_connection(self, number, connection):
        self._connections[number] = connection
        _run_in_background(self._forward_data, number, connection)

    def _forward_data(self, number, connection):
        data = True
        while data:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = connection.recv(16384)
            with self._writing:
                self._writer.write(_HEADER.pack(number, len(data)) + data)
                self._writer.flush()
        connection.close()

    def _deliver_frames(self, reader, port):
        while header := reader.read(_HEADER.size):
            number, length = _HEADER.unpack(header)
            data = reader.read(length)
            if number not in self._connections:
                self._add_connection(number, socket.create_connection(("127.0.0.1", port)))
            with contextlib.suppress(OSError):
                if data:
                    self._connections[number].sendall(data)
                else:
                    self._connections[number].shutdown(socket.SHUT_RDWR)
