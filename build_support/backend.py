"""setuptools' build backend, which also asks pip for nvcc where the machine has none."""

from setuptools.build_meta import *  # noqa: F403

from . import cuda_toolkit


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:  # type: ignore[no-redef]
    return cuda_toolkit.missing_requirements()


def get_requires_for_build_editable(config_settings: object = None) -> list[str]:  # type: ignore[no-redef]
    return cuda_toolkit.missing_requirements()
