"""Runs real Ansible from a warm process."""
