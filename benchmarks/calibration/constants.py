"""The constants fitted so far, on top of the chip files."""

from dataclasses import replace

from calibration.fitting import write_constant
from hlotool.machine.chip import load_chip


class Constants:
    """Keyed by a chip's name, or by "common" for a constant that no chip has its own value of."""

    def __init__(self):
        self._fitted = {"common": {}}

    def chip(self, name):
        fitted = self._fitted["common"] | self._fitted.get(name, {})
        return replace(load_chip(name), **{key: value for key, (value, _) in fitted.items()})

    def set(self, name, values, source):
        self._fitted.setdefault(name, {}).update({key: (value, source) for key, value in values.items()})

    def changes(self):
        """Each constant whose fitted value isn't the one in its file."""
        stored = {name: load_chip("v2" if name == "common" else name) for name in self._fitted}
        return [
            f"{name}.{key}: {getattr(stored[name], key):g} -> {value:g}"
            for name, values in self._fitted.items()
            for key, (value, _) in values.items()
            if getattr(stored[name], key) != value
        ]

    def write(self):
        for name, values in self._fitted.items():
            for key, (value, source) in values.items():
                write_constant(name, key, value, source)
