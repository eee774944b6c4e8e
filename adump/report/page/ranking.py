"""The result of `adump precision`, for the page."""

import math
from typing import Any

from adump.analysis.precision.results import Precision
from adump.report import precision_view
from adump.report.page import packing

_MOST_ROWS = 2000


def ranking_data(found: Precision) -> Any:
    modules = [
        {
            "cells": precision_view.module_cells(row),
            "effect": None
            if row.effect is None or math.isnan(row.effect)
            else min(row.effect, 1e308),
            "overflows": row.overflows,
        }
        for row in found.modules[:_MOST_ROWS]
    ]
    tensors = [
        (row.name, row.kind, row.dtype, *map(precision_view.decibels, figures))
        for row in found.tensors[:_MOST_ROWS]
        if (figures := (row.sqnr_db, row.expected_sqnr_db)) != (None, None) and found.quantised
    ]
    return packing.shown(
        {
            "headline": precision_view.headline(found),
            "advice": list(precision_view.advice(found, everything=False)),
            "maxError": found.max_error,
            "modules": modules,
            "tensors": tensors,
        }
    )
