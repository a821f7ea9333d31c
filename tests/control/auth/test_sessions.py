import pytest
from sqlalchemy import select

from corepair.control.auth.sessions import open_session, read_session_token, redeem_ticket
from corepair.control.db.tables.sessions import sessions

TOKEN = "cpt_example-token"


def read_ciphertexts(service):
    with service.database.read() as connection:
        return connection.scalars(select(sessions.c.sealed_token)).all()


def test_each_session_stores_a_different_ciphertext_of_its_token(service):
    secrets = [open_session(service, TOKEN) for _ in range(2)]
    assert [read_session_token(service, secret) for secret in secrets] == [TOKEN, TOKEN]
    first, second = read_ciphertexts(service)
    assert first != second and TOKEN.encode() not in first + second


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: bytes([data[0] ^ 1]) + data[1:], lambda data: data[:-16], lambda data: b""],
    ids=["flipped_bit", "no_tag", "empty"],
)
def test_corrupt_ciphertext_yields_no_token(service, corrupt):
    for as_ticket, read_token in ((True, redeem_ticket), (False, read_session_token)):
        secret = open_session(service, TOKEN, as_ticket=as_ticket)
        (ciphertext,) = read_ciphertexts(service)
        with service.database.write() as connection:
            connection.execute(sessions.update(), {"sealed_token": corrupt(ciphertext)})
        assert read_token(service, secret) is None
