"""Tables and figures over seeds, from run folders alone."""

from easyfl_ext.tools.reports.reporting import Report, report

__all__ = ["Report", "report"]
