from qa.support.stored import patient_closing  # noqa: F401
