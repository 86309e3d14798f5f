version: 1
tolerances:
  - {match: "Module.lm_head.*", relative_l2: 1e-3, cosine: 0.9999, max_abs: 0.1}
accept:
  - {match: "Torch.mul.0.forward.input.1", reason: a planted fault, inherited_l2: 10, also: [nonfinite, shape]}
