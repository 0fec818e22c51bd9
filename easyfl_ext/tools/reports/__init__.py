"""Tables and figures over seeds, from run folders alone."""

from easyfl_ext.tools.reports.publish import Report, report

__all__ = ["Report", "report"]
