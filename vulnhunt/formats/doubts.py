"""The codes with which an unresolved question of a unit starts, where the gate must tell one kind from another."""

INPUT_NOT_FOLLOWED = "input_not_followed: "  # outside input reaches a call into the target that was not followed
NO_INPUT_UNDERSTOOD = "no_input_understood: "  # the code has dangerous calls, and no input that the analyst knows
