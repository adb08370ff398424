"""Conversations with images and video, as the inputs of vision-language models."""
