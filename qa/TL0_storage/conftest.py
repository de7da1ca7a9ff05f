from qa.support.stored import cache, patient_closing  # noqa: F401
