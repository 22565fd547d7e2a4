"""A recipe names moves, and gives each the values of its knobs."""

Knob = bool | int | float | str | None
Knobs = dict[str, Knob]
Recipe = dict[str, Knobs]  # move -> its knob values
