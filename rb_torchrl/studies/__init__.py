"""Sweeps, statistics, tables and figures. All learning happens in `rb_torchrl.agent`."""
