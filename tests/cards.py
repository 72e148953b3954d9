"""Other cards and other tunings. A card is part of every program's key, so no cached one can hide the change."""

import dataclasses

from acl_cupy._core.device import get_device


def card(multiprocessors=None, *tunings):
    """The card in use, with another size if one is given, and with these tuning records imposed."""
    device = get_device()
    actual = device.cards[device.current()]
    return dataclasses.replace(actual, multiprocessors=multiprocessors or actual.multiprocessors, tunings=tunings)
