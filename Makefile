# Each target installs what it needs into a virtual environment here. `qa/run --help` lists the other tiers.
.PHONY: demo test lint bench generated

demo:
	@qa/run demo $(if $(FOLDER),"$(FOLDER)")

test:
	@qa/run test

lint:
	@qa/run lint

# The operator reference and the pinned API. Tests fail while either is out of date.
generated:
	@qa/run generate

bench:
	@status=0; for name in jobs torch dino video clip lists startup; do qa/run TL2 $$name || status=1; done; exit $$status
