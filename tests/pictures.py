"""Pictures as programs save them, made by Pillow."""

import io
import random

from support import need

try:
    from PIL import Image as Pillow
except ImportError:
    Pillow = None


def picture(kind="PNG", size=(64, 48), mode="RGB", seed=0, **options):
    """Noise, so that it does not compress."""
    need(Pillow, "the package pillow")
    made = Pillow.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3)).convert(mode)
    made.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def opened(data):
    """Its media type and size, once Pillow has decoded all of it."""
    with Pillow.open(io.BytesIO(data)) as found:
        found.load()
        return f"image/{'jpeg' if found.format == 'MPO' else found.format.lower()}", found.size
