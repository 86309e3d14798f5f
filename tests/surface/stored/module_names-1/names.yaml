version: 1
names:
  attention: self_attn
  wo: o_proj
  backbone:
fused:
  wqkv: [q_proj, k_proj, v_proj]
