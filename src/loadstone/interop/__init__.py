"""Thin adapters to torch, torchvision and Ray."""
