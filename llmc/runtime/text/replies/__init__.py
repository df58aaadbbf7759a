"""Separates a chat reply into reasoning, answer and tool calls."""
