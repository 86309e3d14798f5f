"""Jobs of Transformers and of Megatron Core themselves, for layout_real_models.py."""
