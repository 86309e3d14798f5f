"""Which token each place of a batch holds, and which tokens the two sides share."""
