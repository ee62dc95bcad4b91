site_name: rlj-om
site_description: Relations and SQL's joins for Redis, in Python
site_dir: build/site

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.sections, navigation.tabs, navigation.footer, search.highlight]

extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as a code host gives to the Markdown.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
      - guides/choosing.md
      - guides/from-redis-om.md
  - Guides:
      - Model and write:
          - guides/models.md
          - guides/writing.md
          - guides/transactions.md
          - guides/recipes.md
          - guides/testing.md
      - Query:
          - guides/queries.md
          - guides/indexes.md
          - guides/search.md
          - guides/trees.md
          - guides/sql.md
          - guides/dataframes.md
      - React to changes:
          - guides/changes.md
          - guides/live-updates.md
      - Run in production:
          - guides/backends.md
          - guides/tenants.md
          - guides/caching.md
          - guides/memory.md
          - guides/deploying.md
          - guides/migrations.md
          - guides/backups.md
          - guides/importing.md
          - guides/operations.md
          - guides/admin.md
  - Reference:
      - reference/models.md
      - reference/queries.md
      - reference/functions.md
      - reference/transactions.md
      - reference/connections.md
      - reference/upkeep.md
      - reference/errors.md
      - reference/command-line.md
  - How it works:
      - how-it-works/guarantees.md
      - how-it-works/architecture.md
      - how-it-works/format.md
      - performance.md
