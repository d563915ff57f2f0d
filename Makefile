# Builds with the verbs link, which takes these Debian packages or their like:
#     pkg-config libclang-dev libibverbs-dev librdmacm-dev libfabric-dev
# What is installed needs none of them to start. The Open MPI component is built if MPICC, or the mpicc
# on the PATH, is of an Open MPI 4.1 or 5.0 with its internal headers, as in libopenmpi-dev.

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
# In full, so that cargo notices when the PATH leads to another.
export MPICC ?= $(shell command -v mpicc || echo mpicc)

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
BUILT = $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
ROOT = $(DESTDIR)$(PREFIX)
STAGE = $(CARGO_TARGET_DIR)/debian
COMPONENT = $(BUILT)/openmpi/mca_pml_spinwire.so
MANUAL = $(CARGO_TARGET_DIR)/manual
ZSH_FOLDER ?= site-functions

.PHONY: all compare install uninstall deb

all:
	$(CARGO) build --locked --profile $(PROFILE) --workspace --exclude spinwire-simulation --features verbs \
		--target-dir "$(CARGO_TARGET_DIR)"
	rm -f "$(COMPONENT)"
	if grep -q mca_pml_spinwire_component "$(BUILT)/libmca_pml_spinwire.so"; then \
		install -D -m 755 "$(BUILT)/libmca_pml_spinwire.so" "$(COMPONENT)"; \
	fi

install: all
	install -D -m 755 "$(BUILT)/spinwire" "$(ROOT)/bin/spinwire"
	install -D -m 644 -t "$(ROOT)/include" api/c/include/spinwire.h api/c/include/spinwire.hpp
	install -D -m 644 "$(BUILT)/libspinwire_c.a" "$(ROOT)/lib/libspinwire.a"
	install -D -m 755 "$(BUILT)/libspinwire_c.so" "$(ROOT)/lib/libspinwire.so.0"
	ln -sf libspinwire.so.0 "$(ROOT)/lib/libspinwire.so"
	install -D -m 755 "$(BUILT)/libspinwire_fi.so" "$(ROOT)/lib/libfabric/libspinwire-fi.so"
	if [ -f "$(COMPONENT)" ]; then install -D -m 755 -t "$(ROOT)/lib/spinwire" "$(COMPONENT)"; else \
		rm -f "$(ROOT)/lib/spinwire/mca_pml_spinwire.so"; \
		echo "note: there is no Open MPI component, for the reason that cargo gave; Open MPI will use the provider" >&2; \
	fi
	install -d "$(ROOT)/lib/pkgconfig"
	{ realpath -ms "$(PREFIX)" | sed 's/ /\\ /g; s/^/prefix=/'; sed 's/@VERSION@/$(VERSION)/' api/c/spinwire.pc.in; } \
		>"$(ROOT)/lib/pkgconfig/spinwire.pc"
	install -D -m 644 -t "$(ROOT)/lib/cmake/spinwire" packaging/cmake/spinwire-config.cmake
	sed 's/@VERSION@/$(VERSION)/' packaging/cmake/spinwire-config-version.cmake.in \
		>"$(ROOT)/lib/cmake/spinwire/spinwire-config-version.cmake"
	install -D -m 644 packaging/spinwire.lua "$(ROOT)/share/spinwire/spinwire.lua"
	install -d "$(ROOT)/lib/systemd/system"
	sed 's|@PREFIX@|$(abspath $(PREFIX))|' packaging/spinwire-xdp.service.in >"$(ROOT)/lib/systemd/system/spinwire-xdp.service"
	rm -rf "$(MANUAL)"
	"$(BUILT)/spinwire" man-pages --out "$(MANUAL)"
	gzip -9n "$(MANUAL)"/*.1
	for shell in bash zsh fish; do "$(BUILT)/spinwire" completions $$shell >"$(MANUAL)/$$shell" || exit; done
	install -D -m 644 -t "$(ROOT)/share/man/man1" "$(MANUAL)"/*.1.gz
	install -D -m 644 "$(MANUAL)/bash" "$(ROOT)/share/bash-completion/completions/spinwire"
	install -D -m 644 "$(MANUAL)/zsh" "$(ROOT)/share/zsh/$(ZSH_FOLDER)/_spinwire"
	install -D -m 644 "$(MANUAL)/fish" "$(ROOT)/share/fish/vendor_completions.d/spinwire.fish"

uninstall:
	cd "$(ROOT)" && rm -f bin/spinwire include/spinwire.h include/spinwire.hpp lib/libspinwire.* \
		lib/pkgconfig/spinwire.pc lib/cmake/spinwire/spinwire-config*.cmake \
		lib/libfabric/libspinwire-fi.so lib/spinwire/mca_pml_spinwire.so \
		share/man/man1/spinwire.1.gz share/man/man1/spinwire-*.1.gz \
		share/bash-completion/completions/spinwire share/zsh/$(ZSH_FOLDER)/_spinwire \
		share/fish/vendor_completions.d/spinwire.fish share/spinwire/spinwire.lua lib/systemd/system/spinwire-xdp.service

deb:
	rm -rf "$(STAGE)"
	$(MAKE) install DESTDIR="$(STAGE)" PREFIX=/usr ZSH_FOLDER=vendor-completions
	install -D -m 644 LICENSE "$(STAGE)/usr/share/doc/spinwire/copyright"
	cp -r README.md docs "$(STAGE)/usr/share/doc/spinwire/"
	install -D -m 644 packaging/debian/triggers "$(STAGE)/DEBIAN/triggers"
	sed "s/@VERSION@/$(VERSION)/; s/@ARCHITECTURE@/$$(dpkg --print-architecture)/; \
		s/@GLIBC@/$$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)/" packaging/debian/control.in >"$(STAGE)/DEBIAN/control"
	dpkg-deb --root-owner-group -Zgzip --build "$(STAGE)" "$(CARGO_TARGET_DIR)"

# The table of speeds against the floors and the peers that `perf/compare/install DIR` put in PEERS.
# COMPARE takes the flags of perf/compare/run.
compare: all
	perf/compare/run $(if $(PEERS),--peers "$(PEERS)") $(COMPARE) "$(BUILT)/spinwire"
