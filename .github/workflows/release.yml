# A tag such as v0.1.0 makes a release that holds the wheel, the sdist and the chart.
#
# The images are always built. They are pushed when the repository's variable IMAGE names where to,
# as REGISTRY/OWNER/ortserve in lower case, with the secrets REGISTRY_USER and REGISTRY_PASSWORD.
# A run by hand builds everything and publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  packages:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.version.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: astral-sh/setup-uv@v6
      - uses: azure/setup-helm@v4
      - id: version
        name: Check that the tag, the package and the chart name one version
        run: |
          version=$(uv version --short)
          grep --line-regexp --fixed-strings "appVersion: $version" deploy/ortserve/Chart.yaml
          [ "$GITHUB_EVENT_NAME" != push ] || [ "$GITHUB_REF_NAME" = "v$version" ]
          echo "version=$version" >> "$GITHUB_OUTPUT"
      - name: Build the wheel from the sdist, and run it outside the checkout
        run: |
          uv build
          uv tool run --directory "$RUNNER_TEMP" --from "$PWD"/dist/*.whl ortserve serve --help
      - name: Package the chart
        env:
          IMAGE: ${{ vars.IMAGE || 'ortserve' }}
        run: |
          sed --in-place "s|^  repository: ortserve$|  repository: $IMAGE|" deploy/ortserve/values.yaml
          helm lint --strict deploy/ortserve
          helm package deploy/ortserve --destination dist
      - uses: actions/upload-artifact@v4
        with: {name: packages, path: dist, if-no-files-found: error}

  images:
    needs: packages
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - {target: cpu, suffix: ""}
          - {target: export, suffix: -export}
          - {target: cuda, suffix: -cuda}
    env:
      TAG: ${{ vars.IMAGE || 'ortserve' }}:${{ needs.packages.outputs.version }}${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: docker build --target ${{ matrix.target }} --tag "$TAG" .
      - run: docker run --rm "$TAG" serve --help
      - name: Push
        if: github.event_name == 'push' && vars.IMAGE
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${TAG%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_PASSWORD"
          docker push "$TAG"

  release:
    if: github.event_name == 'push'
    needs: [packages, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {name: packages, path: dist}
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
