"""Events as signals, and back."""

from cosmonapse import Signal
from cosmonapse.envelope import task_signal
from hypothesis import given

from cosmo_deerflow.synapse.signals import to_event, to_payload
from tests.synapse.values import EVENTS

TASK = task_signal(input={})


@given(EVENTS)
def test_every_event_comes_back_from_its_signal(event):
    assert to_event(Signal.decode(TASK.reply(*to_payload(event)).encode())) == event
