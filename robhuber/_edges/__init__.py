"""Tests of pairs, and the network that they give."""
