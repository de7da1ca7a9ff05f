# Each target installs what it needs into a virtual environment here. `qa/run --help` lists the other tiers.
.PHONY: demo test lint bench

demo:
	@qa/run demo $(if $(FOLDER),"$(FOLDER)")

test:
	@qa/run test

lint:
	@qa/run lint

bench:
	@qa/run TL2 jobs
