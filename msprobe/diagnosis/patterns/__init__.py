"""What a suspect's error looks like: a scale, an offset, a region."""
