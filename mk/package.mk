# Three ways out of the checkout: an installed tree, a relocatable tarball and a Debian package.

PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr,$(PREFIX)),/etc,$(PREFIX)/etc)
UNITDIR ?= $(PREFIX)/lib/systemd/system
SHARED_FILES = $(wildcard config/*.yaml) $(filter-out deploy/debian/%,$(shell find deploy -type f))

.PHONY: install uninstall bundle deb
install: $(PROGRAM) ## install under PREFIX (/usr/local), below DESTDIR if given
	install -Dm755 $(PROGRAM) '$(DESTDIR)$(PREFIX)/bin/tokamak'
	install -d '$(DESTDIR)$(UNITDIR)' '$(DESTDIR)$(SYSCONFDIR)/tokamak' '$(DESTDIR)$(PREFIX)/share/doc/tokamak'
	sed -e 's|/usr/bin/tokamak|$(PREFIX)/bin/tokamak|' -e 's|/etc/tokamak|$(SYSCONFDIR)/tokamak|' \
		deploy/systemd/tokamak.service >'$(DESTDIR)$(UNITDIR)/tokamak.service'
	chmod 644 '$(DESTDIR)$(UNITDIR)/tokamak.service'
	test -e '$(DESTDIR)$(SYSCONFDIR)/tokamak/config.yaml' || \
		install -m644 config/service.yaml '$(DESTDIR)$(SYSCONFDIR)/tokamak/config.yaml'
	$(Q)for file in README.md CHANGELOG.md $(wildcard docs/*) $(SHARED_FILES); do \
		install -Dm644 $$file '$(DESTDIR)$(PREFIX)/share/doc/tokamak'/$$file || exit; done

uninstall: ## remove what install put in place, except the configuration
	rm -rf '$(DESTDIR)$(PREFIX)/bin/tokamak' '$(DESTDIR)$(UNITDIR)/tokamak.service' \
		'$(DESTDIR)$(PREFIX)/share/doc/tokamak'

# Other fragments add to these two.
BUNDLE_PROGRAMS += $(PROGRAM)
BUNDLE_FILES += README.md CHANGELOG.md pyproject.toml $(wildcard docs/*) $(SHARED_FILES) \
	$(wildcard bench/*.sh bench/*.py) $(call find_files,tools tests/gpu tests/reference tests/e2e,*.py)
BUNDLE := $(BUILD)/tokamak-$(VERSION)-$(shell uname -m).tar.gz
BUNDLE_TREE := $(BUILD)/bundle/tokamak

bundle: ## make a relocatable tarball in build/, with its libraries and the GPU tests
	@$(MAKE) $(PARALLEL) $(BUNDLE_PROGRAMS)
	$(Q)rm -rf $(BUNDLE_TREE) && mkdir -p $(BUNDLE_TREE)/bin
	$(Q)cp $(BUNDLE_PROGRAMS) $(BUNDLE_TREE)/bin && cp --parents $(sort $(BUNDLE_FILES)) $(BUNDLE_TREE)
	$(Q)scripts/bundle.sh $(BUNDLE_TREE)
	$(Q)tar -czf $(BUNDLE) --owner=0 --group=0 --sort=name -C $(dir $(BUNDLE_TREE)) tokamak
	@du -h $(BUNDLE)

deb: ## make a Debian package in build/
	@scripts/deps.sh build deb
	@rm -rf $(BUILD)/deb
	@$(MAKE) $(PARALLEL) -s install DESTDIR=$(abspath $(BUILD))/deb/root PREFIX=/usr SYSCONFDIR=/etc
	$(Q)deploy/debian/build.sh $(BUILD)/deb $(VERSION) $(BUILD)
