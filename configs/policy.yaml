version: 1

tolerances:  # the first entry that fits a row replaces the built-in judgement of its size
  - match: "Module.lm_head.*"
    relative_l2: 1e-3
    cosine: 0.9999

accept:
  - match: "Functional.gelu.*"
    reason: the device's kernel uses the tanh approximation
    relative_l2: 1e-3
