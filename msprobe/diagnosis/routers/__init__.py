"""Recognising the tokens that rounding sent to other experts, where no call shows the choice."""
