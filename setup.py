from setuptools import find_packages, setup

# The kernels live under kernels/ but must not install a package of that name.
setup(
    packages=find_packages(include=["spq_runtime*"]) + find_packages("kernels"),
    py_modules=["spq_launcher"],
    package_dir={"spq_kernels": "kernels/spq_kernels"},
    package_data={
        "spq_runtime": ["py.typed", "data/photographs/*"],
        "spq_kernels": ["py.typed", "plans/measured/*.json"],
    },
)
