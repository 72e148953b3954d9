"""Private. Memory, streams and launches, on a GPU or on the emulator."""

from .kernel import Kernel, Source, Variant
from .protocol import Buffer, Card, Device, DeviceError, Event, Location, Stream
from .selection import get_device

__all__ = [
    "Buffer",
    "Card",
    "Device",
    "DeviceError",
    "Event",
    "Kernel",
    "Location",
    "Source",
    "Stream",
    "Variant",
    "get_device",
]
