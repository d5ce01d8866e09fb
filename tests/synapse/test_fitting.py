"""Replies that are cut to fit a Synapse."""

import random

import pytest
from cosmonapse import Signal, SignalType
from hypothesis import given
from hypothesis import strategies as st

from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.results import FilePiece, TextPiece, Transcript
from cosmo_deerflow.synapse.fitting import fitted
from cosmo_deerflow.synapse.sizes import DEV, UNLIMITED, SizeLimit
from tests.synapse.values import IDS

RUNS = st.lists(st.tuples(st.sampled_from('a"\n\x01数🦌'), st.integers(1, 70_000)), min_size=1, max_size=3)
NAMES = st.sampled_from([(), ("a.md",), ("a-long-name.md",) * 5000])


@given(RUNS, NAMES, st.sampled_from([DEV, SizeLimit(4096), SizeLimit(100_000), UNLIMITED]))
def test_a_piece_is_the_start_of_its_text_and_fits(runs, names, size):
    text = "".join(char * count for char, count in runs)
    for whole in TextPiece(IDS, text, 0, len(text), names), Transcript(text, 0, len(text)):
        reply = fitted(whole, size)
        assert reply["response"] and text.startswith(reply["response"]) and size.room(reply) >= 0


@pytest.mark.parametrize("char", 'a"数🦌')
@pytest.mark.parametrize("size", [DEV, SizeLimit(1 << 20)])
def test_a_piece_fills_most_of_its_signal(char, size):
    assert 0 <= size.room(fitted(Transcript(char * (2 << 20), 0, 2 << 20), size)) < size.limit / 10


@pytest.mark.parametrize("size", [DEV, SizeLimit(1 << 20)])
@pytest.mark.parametrize("length", [0, 5000])
def test_a_piece_of_a_file_is_counted_as_if_it_were_encoded(size, length):
    output = fitted(FilePiece(IDS, File('数".md', 9999, random.Random(1).randbytes(length), 0)), size)
    reply = Signal(type=SignalType.AGENT_OUTPUT, payload={"output": output | {"added": 1}, "by": "\n"}, meta={"a": 1})
    assert size.room_in(reply) == size.room([reply.payload, reply.meta])
