"""Choosing each node's backend, rewriting for it, and copying values between memories."""
