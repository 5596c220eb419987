"""The work of the commands that measure, plan and chart."""
