# Each target installs what it needs into a virtual environment here. `qa/run --help` lists the other tiers.
.PHONY: demo test lint docs bench generated

demo:
	@qa/run demo $(if $(FOLDER),"$(FOLDER)")

test:
	@qa/run test

lint:
	@qa/run lint

# The manual as a site, in site/. A broken link or a page outside the navigation fails it.
docs:
	@qa/run docs

# The reference pages and the pinned API. Tests fail while any is out of date.
generated:
	@qa/run generate

bench:
	@status=0; for name in jobs torch dino video clip lists startup; do qa/run TL2 $$name || status=1; done; exit $$status
