"""Calibrated probabilities for a fitted classifier."""

from rashomon_rep.calibration.calibrator import NeighborhoodCalibrator
from rashomon_rep.calibration.scaler import AgreementTemperatureScaler

__all__ = ["AgreementTemperatureScaler", "NeighborhoodCalibrator"]
