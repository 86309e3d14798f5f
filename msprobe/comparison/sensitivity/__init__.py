"""How much error an operator hands out for the error that it is handed.

Each rule is a first-order estimate from sizes alone. They exist because honest operators amplify: sums cancel,
quotients are steep near zero, and a ReLU gradient jumps where its input changes sign.
"""
