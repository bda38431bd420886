"""The socket that carries file descriptors between ranks."""

import os
import socket
import tempfile
from array import array
from contextlib import ExitStack, contextmanager

import pytest
import torch

from engine_plugin.distributed import _descriptors
from engine_plugin.distributed._bootstrap import Bootstrap
from engine_plugin.distributed._descriptors import fetched, serving
from tests.support.rig import open_files

ANOTHER_USER = 54321


@contextmanager
def files_holding(*texts):
    with ExitStack() as opened:
        fds = [os.memfd_create("test") for _ in texts]
        for fd, text in zip(fds, texts, strict=True):
            opened.callback(os.close, fd)
            os.write(fd, text.encode())
        yield fds


def contents(address, indices):
    with fetched(address, indices) as fds:
        assert not any(map(os.get_inheritable, fds))
        return [os.pread(fd, 100, 0).decode() for fd in fds]


def swap_many(ctx, long_folder):
    ctx.monkeypatch.setenv("TMPDIR", long_folder)
    ctx.monkeypatch.setattr(tempfile, "tempdir", None)
    bootstrap, count, before = Bootstrap(ctx.group, ctx.device), 300, open_files()
    with files_holding(*(f"{ctx.rank}:{index}" for index in range(count))) as fds, serving(fds) as address:
        for rank, server in enumerate(bootstrap.gather(address)):
            assert contents(server, range(count)) == [f"{rank}:{index}" for index in range(count)]
        bootstrap.barrier()
    assert open_files() <= before


def test_siblings_swap_more_than_one_message_holds_under_a_long_tmpdir(ranks, tmp_path):
    folder = tmp_path / ("d" * 200)
    folder.mkdir()
    ranks.run(3, swap_many, str(folder))


def test_a_bad_request_does_not_stop_the_server():
    with files_holding("kept") as fds, serving(fds) as address:
        with pytest.raises(ConnectionError, match="got 0 of 1 descriptors"):
            contents(address, [7])
        assert contents(address, [0]) == ["kept"]
    with pytest.raises(ConnectionRefusedError, match="gone, or in another network namespace"):
        contents(address, [0])


def test_a_silent_server_is_given_up_on(monkeypatch):
    monkeypatch.setattr(_descriptors, "TIMEOUT_S", 0.05)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
        silent.bind(b"\0tpfuse-test-" + os.urandom(8).hex().encode())
        silent.listen()
        with pytest.raises(TimeoutError):
            contents(silent.getsockname(), [0])


def answer_to_a_client_that_checks_nothing(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(10)
        connection.connect(address)
        try:
            connection.send(array("I", [0]))
            return socket.recv_fds(connection, 1, 1)[1]
        except ConnectionError:
            return []


def meet_another_user(ctx):
    bootstrap = Bootstrap(ctx.group, ctx.device)
    with files_holding("private") as fds, serving(fds) as own_address:
        address = bootstrap.gather(own_address)[0]
        if ctx.rank == 1:
            os.seteuid(ANOTHER_USER)
            try:
                assert answer_to_a_client_that_checks_nothing(address) == []
                with pytest.raises(PermissionError, match=f"is user 0, and we are user {ANOTHER_USER}"):
                    contents(address, [0])
            finally:
                os.seteuid(0)
            assert contents(address, [0]) == ["private"]
        bootstrap.barrier()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.skipif(torch.cuda.is_available(), reason="a worker that holds a GPU must not change its user")
def test_both_ends_refuse_another_user(ranks):
    ranks.run(2, meet_another_user)


def test_both_ends_refuse_a_peer_whose_user_is_not_theirs(monkeypatch):
    """The same refusals with no need for root: this process takes itself for someone else."""
    with files_holding("private") as fds, serving(fds) as address:
        monkeypatch.setattr(os, "geteuid", lambda: ANOTHER_USER)
        assert answer_to_a_client_that_checks_nothing(address) == []
        with pytest.raises(PermissionError, match=f"we are user {ANOTHER_USER}"):
            contents(address, [0])
